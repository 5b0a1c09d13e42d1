{{- with .Values.endorsers }}
{{- if .nodes }}
{{- /* No volume's name has a dot. */}}
{{- $this := dict "root" $ "name" "ledger.endorsers" }}
{{- if .attestation }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
data:
  endorser.policy: {{ include "rbc.attestation" .attestation | toJson }}
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rbc.selector" $this | nindent 6 }}
  # An endorser that restarts is blank, so only the guards can tell when the next may go.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "rbc.selector" $this | nindent 8 }}
      annotations:
        checksum/config: {{ include "rbc.attestation" .attestation | sha256sum | quote }}
    spec:
      {{- include "rbc.placement" (dict "root" $ "nodes" .nodes) | nindent 6 }}
      containers:
        - name: endorser
          {{- include "rbc.image" $ | nindent 10 }}
          command: [/usr/bin/rbc, endorser]
          env:
            - {name: RBC_ENDORSER_LISTEN, value: "0.0.0.0:{{ int .port }}"}
            - {name: RBC_LOG_FORMAT, value: json}
            {{- if .attestation }}
            - {name: RBC_ENDORSER_POLICY, value: /etc/rbc/endorser.policy}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ int .port }}}
          # There is no liveness probe, because it would restart blank.
          readinessProbe:
            tcpSocket: {port: grpc}
          resources: {{ toJson .resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .attestation }}
            # To get attestation reports, and to lock its memory, without which it does not start.
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            # There it shows the guard that it runs.
            - {name: run, mountPath: /run/rbc}
            {{- if .attestation }}
            - {name: config, mountPath: /etc/rbc, readOnly: true}
            {{- include "rbc.attestationMounts" .attestation | indent 12 }}
            {{- end }}
      volumes:
        {{- include "rbc.runVolume" . | nindent 8 }}
        {{- if .attestation }}
        - name: config
          configMap: {name: {{ include "rbc.name" $this | quote }}}
        {{- include "rbc.attestationVolumes" .attestation | indent 8 }}
        {{- end }}
{{- end }}
{{- end }}
