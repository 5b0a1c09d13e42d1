{{- $taken := dict }}
{{- range $name, $volume := .Values.volumes }}
{{- $this := dict "root" $ "name" $name "volume" $volume }}
{{- $port := $volume.metricsPort | default 9740 | int }}
{{- range $node, $_ := $volume.nodes }}
{{- with get $taken (print $node ":" $port) }}
{{- fail (printf "volumes %s and %s share node %s; give each a metricsPort of its own" . $name $node) }}
{{- end }}
{{- $_ := set $taken (print $node ":" $port) $name }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
data:
  {{ $name }}.toml: {{ include "rbc.config" $this | toJson }}
  {{- with $volume.etcdCA }}
  etcd-ca.pem: {{ toJson . }}
  {{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rbc.selector" $this | nindent 6 }}
  updateStrategy:
    type: {{ $.Values.updateStrategy }}
    {{- if eq $.Values.updateStrategy "RollingUpdate" }}
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "rbc.selector" $this | nindent 8 }}
      annotations:
        checksum/config: {{ print (include "rbc.config" $this) $volume.etcdCA | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote $port }}
    spec:
      {{- include "rbc.placement" (dict "root" $ "nodes" (keys $volume.nodes | sortAlpha)) | nindent 6 }}
      {{- if eq ($volume.via | default "auto") "ublk" }}
      # Some kernels refuse ublk in a pid namespace. There, `auto` takes loop instead.
      hostPID: true
      {{- end }}
      # rbc stops itself within 70 s.
      terminationGracePeriodSeconds: 80
      containers:
        - name: rbc
          {{- include "rbc.image" $ | nindent 10 }}
          command: [/usr/bin/rbc, serve]
          env:
            - name: RBC_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: RBC_VIA, value: {{ $volume.via | default "auto" }}}
            - {name: RBC_LOG_FORMAT, value: json}
          ports:
            - {name: metrics, containerPort: {{ $port }}}
          # Ready once this node has a complete copy, whatever the others have. A rolling update replaces
          # all unready pods at once, so there the ledger's trouble must not make all unready.
          readinessProbe:
            httpGet:
              path: /readyz{{ if eq $.Values.updateStrategy "RollingUpdate" }}?exclude=ledger{{ end }}
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 5
          # Not over HTTP, where anyone on the network could crowd it out and have the node killed.
          livenessProbe:
            exec: {command: [/usr/bin/rbc, status]}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          resources: {{ toJson $.Values.resources }}
          securityContext:
            # Kubernetes has no narrower way to let a pod open devices that appear after it starts.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/rbc, readOnly: true}
            - {name: dev, mountPath: /dev}
            - {name: run, mountPath: /run/rbc}
            - {name: tmp, mountPath: /tmp}
            - {name: ublk, mountPath: /run/ublksrvd}
            {{- include "rbc.attestationMounts" $volume.attestation | indent 12 }}
      volumes:
        - name: config
          projected:
            defaultMode: 256
            sources:
              - configMap: {name: {{ include "rbc.name" $this | quote }}}
              {{- with $volume.keySecret }}
              - secret: {name: {{ quote . }}, items: [{key: {{ $name }}.key, path: key}]}
              {{- end }}
              {{- with $volume.etcdClientSecret }}
              - secret: {name: {{ quote . }}}
              {{- end }}
              {{- with $volume.etcdPasswordSecret }}
              - secret: {name: {{ quote . }}, items: [{key: password, path: etcd-password}]}
              {{- end }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: run, hostPath: {path: /run/rbc, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        - {name: ublk, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- include "rbc.attestationVolumes" $volume.attestation | indent 8 }}
{{- end }}
