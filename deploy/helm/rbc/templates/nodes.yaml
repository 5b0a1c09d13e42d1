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
  {{- with $volume.bucketCA }}
  bucket-ca.pem: {{ toJson . }}
  {{- end }}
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
  # The guards replace the pods, since only they can tell when that is safe.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "rbc.selector" $this | nindent 8 }}
      annotations:
        checksum/config: {{ print (include "rbc.config" $this) $volume.etcdCA $volume.bucketCA | sha256sum | quote }}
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
            {{- include "rbc.environment" . | nindent 12 }}
            - {name: RBC_VIA, value: {{ $volume.via | default "auto" }}}
          ports:
            - {name: metrics, containerPort: {{ $port }}}
          # Ready once this node has a complete copy, whatever the others have.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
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
        {{- include "rbc.configVolume" $this | nindent 8 }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        {{- include "rbc.runVolume" . | nindent 8 }}
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        - {name: ublk, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- include "rbc.attestationVolumes" $volume.attestation | indent 8 }}
{{- end }}
