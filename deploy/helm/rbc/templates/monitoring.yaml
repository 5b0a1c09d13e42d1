{{- if (.Values.monitoring).enabled }}
{{- $this := dict "root" $ "name" "node.monitoring" }}
{{- range $kind := list "PrometheusRule" "PodMonitor" }}
---
apiVersion: monitoring.coreos.com/v1
kind: {{ $kind }}
metadata:
  name: {{ include "rbc.name" $this | quote }}
  labels: {{ merge dict ($.Values.monitoring.labels | default dict) (include "rbc.selector" $this | fromYaml) | toJson }}
spec:
  {{- if eq $kind "PrometheusRule" }}
  {{- $.Files.Get "alerts.yml" | nindent 2 }}
  {{- else }}
  selector:
    matchLabels:
      app.kubernetes.io/name: rbc
      app.kubernetes.io/instance: {{ quote $.Release.Name }}
  podMetricsEndpoints:
    # The rules need the series' own `node`.
    - {port: metrics, honorLabels: true}
  {{- end }}
{{- end }}
{{- end }}
