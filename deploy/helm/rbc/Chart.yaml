apiVersion: v2
name: rbc
description: Block devices for confidential nodes that the host cannot roll back
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
