{{- range $name, $volume := .Values.volumes }}
{{- $this := dict "root" $ "name" $name "volume" $volume }}
{{- $volumeName := include "rbc.name" $this }}
{{- with $volume.primary }}
{{- $_ := get $volume.nodes . | required (printf "the primary of volume %s is not among its nodes" $name) }}
{{- /* Its node cannot be changed, so a new primary gets a new one. */}}
{{- $volumeName = printf "%s-%s" $volumeName . }}
{{- end }}
{{- $volumeName = $volume.persistentVolume | default $volumeName }}
{{- if $.Release.IsUpgrade }}
{{- /* Helm would otherwise delete a PersistentVolume that a claim has, or fail halfway. */}}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
{{- $stays := ternary .spec.local (and .spec.csi (eq .metadata.name $volumeName)) (hasKey $volume "primary") }}
{{- if and (eq .status.phase "Bound") (eq (.spec.storageClassName | default "") (include "rbc.name" $this)) (not $stays) }}
{{- fail (printf "volume %s is claimed as PersistentVolume %s, which these values would replace; put `primary` and `persistentVolume` back as they were, or see \"Unpinning a volume\" in rbc's manual" $name .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
---
# A class for each volume, so that a claim gets this volume and no other.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  {{- include "rbc.metadata" $this | nindent 2 }}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Retain
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ quote $volumeName }}
  labels:
    {{- include "rbc.selector" $this | nindent 4 }}
spec:
  storageClassName: {{ include "rbc.name" $this | quote }}
  capacity: {storage: {{ $volume.size }}}
  accessModes: [ReadWriteOnce]
  volumeMode: {{ $volume.volumeMode | default "Filesystem" }}
  persistentVolumeReclaimPolicy: Retain
  {{- with $volume.mountOptions }}
  mountOptions: {{ toJson . }}
  {{- end }}
  {{- if $volume.primary }}
  local:
    path: /dev/rbc/{{ $name }}
    # A kubelet formats a device that it cannot read. There is no mkfs.auto, so with this it cannot.
    fsType: {{ $volume.fsType | default "auto" | quote }}
  {{- else }}
  csi:
    driver: {{ include "rbc.driver" $ | quote }}
    volumeHandle: {{ printf "%s:%s" $name (lower $volume.id) | quote }}
    {{- if ne ($volume.fsType | default "auto") "auto" }}
    fsType: {{ quote $volume.fsType }}
    {{- end }}
  {{- end }}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            {{- if $volume.primary }}
            - key: kubernetes.io/hostname
              operator: In
              values: [{{ (get $volume.nodes $volume.primary).hostname | default $volume.primary | quote }}]
            {{- else }}
            # The driver has the kubelet set this label. Names could not be changed here, once a node is replaced.
            - {key: {{ printf "%s/%s" (include "rbc.driver" $) $name | quote }}, operator: In, values: ["true"]}
            {{- end }}
{{- end }}
