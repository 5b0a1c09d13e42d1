{{/* Each of these takes a dict of root, name and volume. */}}

{{- define "rbc.name" -}}
{{ .root.Release.Name }}-{{ .name }}
{{- end }}

{{- define "rbc.selector" -}}
app.kubernetes.io/name: rbc
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .name | quote }}
{{- end }}

{{- define "rbc.metadata" -}}
name: {{ include "rbc.name" . | quote }}
labels:
  {{- include "rbc.selector" . | nindent 2 }}
{{- end }}

{{/* The volume's configuration file. JSON's strings, numbers and lists are TOML's too. */}}
{{- define "rbc.config" -}}
name = {{ toJson .name }}
{{- with .volume }}
id = {{ toJson .id }}
authority = {{ toJson .authority }}
ledger = {{ toJson .ledger }}
metrics = {{ printf "%s:%d" (.metricsHost | default "0.0.0.0") (.metricsPort | default 9740 | int) | toJson }}
{{- if .keySecret }}
key_file = "key"
{{- end }}
{{- if .bucketCA }}
bucket_ca = "bucket-ca.pem"
{{- end }}
{{- with .bucketCredentials }}
bucket_credentials = {{ toJson . }}
{{- end }}
{{- if .etcdCA }}
etcd_ca = "etcd-ca.pem"
{{- end }}
{{- if .etcdClientSecret }}
etcd_cert = "tls.crt"
etcd_key = "tls.key"
{{- end }}
{{- with .etcdUser }}
etcd_user = {{ toJson . }}
etcd_password_file = "etcd-password"
{{- end }}
{{- range $name, $node := .nodes }}
nodes.{{ toJson $name }} = {{ toJson $node.address }}
disks.{{ toJson $name }} = {{ toJson $node.disk }}
{{- end }}
{{- range $key, $value := .settings }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- include "rbc.attestation" .attestation }}
{{- end }}
{{- end }}

{{/* This one takes a policy, or nothing. */}}
{{- define "rbc.attestation" -}}
{{- with . }}
[attestation]
{{- range $key, $value := omit . "min_tcb" "mitigations" "azure" "tdx" }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- range $generation, $bits := .mitigations }}
mitigations.{{ $generation }} = {{ toJson $bits }}
{{- end }}
{{- if kindIs "string" .min_tcb }}
min_tcb = {{ toJson .min_tcb }}
{{- else }}
{{- range $generation, $parts := .min_tcb }}
[attestation.min_tcb.{{ $generation }}]
{{- range $part, $version := $parts }}
{{ $part }} = {{ toJson $version }}
{{- end }}
{{- end }}
{{- end }}
{{- range $platform, $images := pick . "azure" "tdx" }}
{{- range $images }}
[[attestation.{{ $platform }}]]
{{- range $register, $value := . }}
{{ $register }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every pod has in common. It takes a dict of root, a list of nodes and, if it calls the API server, an account. */}}
{{- define "rbc.placement" -}}
# The nodes' own addresses are in the configuration, and a flush must not depend on a network plugin.
hostNetwork: true
{{- with .account }}
serviceAccountName: {{ quote . }}
{{- else }}
automountServiceAccountToken: false
{{- end }}
enableServiceLinks: false
{{- with .root.Values }}
dnsPolicy: {{ .dnsPolicy | default "Default" }}
priorityClassName: {{ .priorityClassName | quote }}
imagePullSecrets: {{ toJson .imagePullSecrets }}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- end }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- range .nodes }}
        - matchFields:
            - {key: metadata.name, operator: In, values: [{{ quote . }}]}
        {{- end }}
{{- end }}

{{/* This one takes the root. */}}
{{- define "rbc.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What attestation needs of the node: configfs for reports, and any folder of certificates. */}}
{{- define "rbc.attestationMounts" -}}
{{- with . }}
- {name: configfs, mountPath: /sys/kernel/config}
{{- with .certs }}
- {name: certs, mountPath: {{ toJson . }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "rbc.attestationVolumes" -}}
{{- with . }}
- {name: configfs, hostPath: {path: /sys/kernel/config, type: Directory}}
{{- with .certs }}
- {name: certs, hostPath: {path: {{ toJson . }}, type: Directory}}
{{- end }}
{{- end }}
{{- end }}

{{/* The files of /etc/rbc. It takes a dict of root, name and volume. */}}
{{- define "rbc.configVolume" -}}
- name: config
  projected:
    defaultMode: 256
    sources:
      - configMap: {name: {{ include "rbc.name" . | quote }}}
      {{- with .volume.keySecret }}
      - secret: {name: {{ quote . }}, items: [{key: {{ $.name }}.key, path: key}]}
      {{- end }}
      {{- with .volume.etcdClientSecret }}
      - secret: {name: {{ quote . }}}
      {{- end }}
      {{- with .volume.etcdPasswordSecret }}
      - secret: {name: {{ quote . }}, items: [{key: password, path: etcd-password}]}
      {{- end }}
{{- end }}

{{/* These two take nothing. */}}
{{- define "rbc.runVolume" -}}
- {name: run, hostPath: {path: /run/rbc, type: DirectoryOrCreate}}
{{- end }}

{{- define "rbc.environment" -}}
- name: RBC_NODE
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
- {name: RBC_LOG_FORMAT, value: json}
{{- end }}

{{/* This one takes the root. */}}
{{- define "rbc.driver" -}}
{{ .Release.Name }}.csi.rbc
{{- end }}

{{/* A role for the account of the same name. It takes a dict of root, name, kind and rules. */}}
{{- define "rbc.role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  {{- include "rbc.metadata" . | nindent 2 }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- include "rbc.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ include "rbc.name" . | quote }}}
subjects: [{kind: ServiceAccount, name: {{ include "rbc.name" . | quote }}, namespace: {{ quote .root.Release.Namespace }}}]
{{- end }}
