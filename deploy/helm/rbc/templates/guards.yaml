{{- $nodes := (.Values.endorsers).nodes | default list }}
{{- $arguments := list (print "--namespace=" .Release.Namespace) (print "--release=" .Release.Name) }}
{{- $verbs := list "list" }}
{{- range $name, $volume := .Values.volumes }}
{{- $nodes = concat $nodes (keys $volume.nodes) }}
{{- if not $volume.primary }}
{{- $arguments = append $arguments (print "--move=" $name) }}
{{- end }}
{{- end }}
{{- if eq .Values.updateStrategy "RollingUpdate" }}
{{- $arguments = append $arguments "--update" }}
{{- $verbs = append $verbs "delete" }}
{{- end }}
{{- $nodes = $nodes | uniq | sortAlpha }}
{{- if $nodes }}
{{- /* No volume's name has a dot. */}}
{{- $this := dict "root" $ "name" "node.guard" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
---
{{ include "rbc.role" (merge (dict "kind" "Role" "rules" (list
  (dict "apiGroups" (list "") "resources" (list "pods") "verbs" $verbs)
  (dict "apiGroups" (list "apps") "resources" (list "controllerrevisions") "verbs" (list "list")))) $this) }}
---
{{ include "rbc.role" (merge (dict "kind" "ClusterRole" "rules" (list
  (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "get")))) $this) }}
---
# One machine is drained at a time, and its guard has no other place until it is uncordoned.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "rbc.selector" $this | nindent 6 }}
---
# One on each machine, but no DaemonSet, whose pods a drain would ignore.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
spec:
  replicas: {{ len $nodes }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: "100%"}}
  selector:
    matchLabels:
      {{- include "rbc.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rbc.selector" $this | nindent 8 }}
    spec:
      {{- include "rbc.placement" (dict "root" $ "nodes" $nodes "account" (include "rbc.name" $this)) | nindent 6 }}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "rbc.selector" $this | nindent 18 }}
      # The longest that it holds up a drain: 30 days.
      terminationGracePeriodSeconds: 2592000
      containers:
        - name: guard
          {{- include "rbc.image" $ | nindent 10 }}
          command: [/usr/bin/rbc, kubernetes, guard, --ready-file=/dev/shm/ready]
          args: {{ toJson $arguments }}
          env:
            {{- include "rbc.environment" . | nindent 12 }}
          # It is not ready while its node has been cordoned ever since it started. With an emptyDir
          # for that file, `kubectl drain` would refuse to evict it.
          startupProbe:
            exec: {command: [/usr/bin/stat, /dev/shm/ready]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1000000
          resources: {requests: {cpu: 10m, memory: 32Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: run, mountPath: /run/rbc, readOnly: true}
      volumes:
        {{- include "rbc.runVolume" . | nindent 8 }}
{{- end }}
