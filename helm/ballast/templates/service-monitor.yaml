{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "ballast.name" . }}
  labels:
    {{- merge (include "ballast.labels" (dict "root" $) | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
  selector:
    matchLabels:
      {{- include "ballast.selector" (dict "root" $ "component" "router") | nindent 6 }}
{{- end }}
