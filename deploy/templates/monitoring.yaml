{{- if not .Values.target.rbacOnly }}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "machinist.metadata" (list $ "" .labels) }}
spec:
  selector:
    matchLabels:
      {{- include "machinist.selector" $ | nindent 6 }}
      app.kubernetes.io/component: manager
  endpoints:
    # A series' own `namespace` is its Machine's, and must not give way to the pod's.
    - {port: metrics, interval: {{ quote .interval }}, honorLabels: true}
{{- end }}
{{- end }}
{{- with .Values.metrics.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "machinist.metadata" (list $ "" .labels) }}
spec: {{ $.Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "machinist.metadata" (list $ "-dashboard" .labels) }}
data:
  machinist.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
{{- end }}
