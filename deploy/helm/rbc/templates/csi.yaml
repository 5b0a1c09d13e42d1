{{- $nodes := list }}
{{- $arguments := list }}
{{- range $name, $volume := .Values.volumes }}
{{- range $node, $_ := ternary dict $volume.nodes (hasKey $volume "primary") }}
{{- $nodes = append $nodes $node }}
{{- $arguments = append $arguments (printf "--volume=%s@%s" $name $node) }}
{{- end }}
{{- end }}
{{- if $nodes }}
{{- /* No volume's name has a dot. */}}
{{- $this := dict "root" $ "name" "csi.driver" }}
{{- $driver := include "rbc.driver" $ }}
{{- /* `helm upgrade --reuse-values` hides the defaults in values.yaml that the last chart lacked. */}}
{{- $kubelet := (.Values.csi).kubeletDir | default "/var/lib/kubelet" }}
{{- $folder := printf "%s/plugins/%s" $kubelet $driver }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote $driver }}
spec:
  attachRequired: false
  # So that it knows which pods to replace when a device has ended.
  podInfoOnMount: true
  fsGroupPolicy: File
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
---
{{ include "rbc.role" (merge (dict "kind" "ClusterRole" "rules" (list
  (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "get" "delete")))) $this) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rbc.selector" $this | nindent 6 }}
  # No mount depends on it, and a node that is down must not hold up the others.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: "100%"}}
  template:
    metadata:
      labels:
        {{- include "rbc.selector" $this | nindent 8 }}
    spec:
      {{- include "rbc.placement" (dict "root" $ "nodes" ($nodes | uniq | sortAlpha) "account" (include "rbc.name" $this)) | nindent 6 }}
      # For a file system that it is making.
      terminationGracePeriodSeconds: 300
      containers:
        - name: driver
          {{- include "rbc.image" $ | nindent 10 }}
          command: [/usr/bin/rbc, kubernetes, csi, {{ print "--name=" $driver | quote }}, --socket=/csi/csi.sock]
          args: {{ toJson $arguments }}
          env:
            {{- include "rbc.environment" . | nindent 12 }}
          resources: {requests: {cpu: 10m, memory: 64Mi}}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote $kubelet }}, mountPropagation: Bidirectional}
            - {name: socket, mountPath: /csi}
            - {name: dev, mountPath: /dev}
            - {name: run, mountPath: /run/rbc}
        - name: registrar
          image: {{ (.Values.csi).registrarImage | default "registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.15.0" | quote }}
          args: [--csi-address=/csi/csi.sock, {{ printf "--kubelet-registration-path=%s/csi.sock" $folder | quote }}]
          resources: {requests: {cpu: 10m, memory: 20Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: registry, mountPath: /registration}
      volumes:
        - {name: kubelet, hostPath: {path: {{ quote $kubelet }}, type: Directory}}
        - {name: socket, hostPath: {path: {{ quote $folder }}, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: {{ print $kubelet "/plugins_registry" | quote }}, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        {{- include "rbc.runVolume" . | nindent 8 }}
{{- end }}
