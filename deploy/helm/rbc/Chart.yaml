apiVersion: v2
name: rbc
description: Block devices for confidential nodes that the host cannot roll back
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
