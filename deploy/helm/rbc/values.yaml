image:
  # Build it with `make container`, and push it to a registry of your own.
  repository: rbc
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The label and the taints of your confidential node pool.
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
# Evicting a node's pod is a power cut for the application on it.
priorityClassName: system-node-critical

# Set no memory limit: the pod writes other pods' memory back, so it must not be killed for it.
# The cache takes 8Mi for each Gi that a volume holds, up to a sixteenth of the machine. Request that too, or set `cache`.
resources:
  requests:
    cpu: 250m
    memory: 512Mi

# Replacing the pod of a primary that is in use restarts its application, so with OnDelete you choose when.
# RollingUpdate goes through the machines one by one, each once the volumes and the ledger can do without it.
updateStrategy: OnDelete

# With Default, names in a ledger's URL resolve as on the node, and need nothing that runs in the cluster.
dnsPolicy: Default

csi: {}
#  kubeletDir: /var/lib/kubelet
#  # Kubernetes' own program, which introduces the driver to the kubelet. The default is its published image.
#  registrarImage: registry.example/csi-node-driver-registrar:v2.15.0

# A PrometheusRule with the alerts and a PodMonitor, which need the Prometheus Operator.
monitoring:
  enabled: false
  # Whatever your Prometheus selects them by.
  labels: {}

# A Nimble ledger's endorsers, if you name three or more nodes. See docs/reference/nimble.md.
endorsers:
  nodes: []
  port: 7500
  resources:
    requests:
      cpu: 100m
      memory: 64Mi
  # attestation:
  #   measurements: [5feee30d...]
  #   min_tcb: {milan: {bootloader: 4, tee: 0, snp: 24, microcode: 219}}

# Volumes by name. Create each with `rbc init` first. docs/kubernetes.md describes the keys.
volumes: {}
#  pg:
#    id: 0123456789abcdef0123456789abcdef
#    authority: 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
#    ledger: etcd://ledger.example:2379
#    size: 100Gi
#    nodes:
#      node-a: {address: "10.0.0.1:7400", disk: /dev/nvme1n1}
#      node-b: {address: "10.0.0.2:7400", disk: /dev/nvme1n1}
#    attestation:
#      measurements: [5feee30d...]
#      min_tcb: {milan: {bootloader: 4, tee: 0, snp: 24, microcode: 219}}
#    # Or, although whoever can read Secrets can then read the volume:
#    # keySecret: pg-key
#    snapshots: {repo: "s3://backups/pg", schedule: "0 2 * * *", envSecret: pg-backups}
