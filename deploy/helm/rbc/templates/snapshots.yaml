{{- range $name, $volume := .Values.volumes }}
{{- with $snapshots := $volume.snapshots }}
{{- range $node, $_ := $volume.nodes }}
{{- $this := dict "root" $ "name" (print $name ".snapshots") }}
---
# One for each node, since only the primary can take a snapshot.
apiVersion: batch/v1
kind: CronJob
metadata:
  # Its name may have 52 characters.
  name: {{ printf "%s-snapshot-%s" (print $.Release.Name "-" $name | trunc 34) (print $.Release.Name "/" $name "/" $node | sha256sum | trunc 8) | quote }}
  labels:
    {{- include "rbc.selector" $this | nindent 4 }}
spec:
  schedule: {{ $snapshots.schedule | default "0 2 * * *" | quote }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 3
      template:
        metadata:
          labels:
            {{- include "rbc.selector" $this | nindent 12 }}
        spec:
          {{- include "rbc.placement" (dict "root" $ "nodes" (list $node)) | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: snapshot
              {{- include "rbc.image" $ | nindent 14 }}
              command: [/usr/bin/rbc, snapshot, create, --if-primary]
              env:
                {{- include "rbc.environment" . | nindent 16 }}
                {{- /* Kubernetes would expand $(NAME). */}}
                - {name: RBC_REPO, value: {{ $snapshots.repo | replace "$" "$$" | toJson }}}
                {{- range $key, $count := pick $snapshots "keep" "keepDaily" "keepWeekly" "keepMonthly" }}
                {{- if not $volume.keySecret }}
                {{- fail (printf "pruning takes the key, which volume %s keeps out of the cluster; remove snapshots.%s, and prune where the key is" $name $key) }}
                {{- end }}
                - {name: RBC_{{ snakecase $key | upper }}, value: {{ int $count | quote }}}
                {{- end }}
              {{- with $snapshots.envSecret }}
              envFrom: [{secretRef: {name: {{ quote . }}}}]
              {{- end }}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL], add: [IPC_LOCK]}
                readOnlyRootFilesystem: true
                seccompProfile: {type: RuntimeDefault}
              volumeMounts:
                - {name: config, mountPath: /etc/rbc, readOnly: true}
                - {name: run, mountPath: /run/rbc, readOnly: true}
          volumes:
            {{- include "rbc.configVolume" (dict "root" $ "name" $name "volume" $volume) | nindent 12 }}
            {{- include "rbc.runVolume" . | nindent 12 }}
{{- end }}
{{- end }}
{{- end }}
