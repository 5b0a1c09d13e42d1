{{- range $name, $volume := .Values.volumes }}
{{- $this := dict "root" $ "name" $name "volume" $volume }}
{{- $primary := get $volume.nodes $volume.primary | required (printf "the primary of volume %s is not among its nodes" $name) }}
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
  # Its node cannot be changed, so a new primary gets a new one.
  name: {{ printf "%s-%s" (include "rbc.name" $this) $volume.primary | quote }}
  labels:
    {{- include "rbc.selector" $this | nindent 4 }}
spec:
  storageClassName: {{ include "rbc.name" $this | quote }}
  capacity: {storage: {{ $volume.size }}}
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Retain
  local:
    path: /dev/rbc/{{ $name }}
    # A kubelet formats a device that it cannot read. There is no mkfs.auto, so with this it cannot.
    fsType: {{ $volume.fsType | default "auto" | quote }}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - key: kubernetes.io/hostname
              operator: In
              values: [{{ $primary.hostname | default $volume.primary | quote }}]
{{- end }}
