{{- if .Values.dashboard.enabled }}
{{- $queries := .Files.Get "files/queries.yaml" | fromYaml }}
{{- $release := include "ballast.series" . }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $i, $panel := .Files.Get "files/panels.yaml" | fromYamlArray }}
  {{- $targets := list }}
  {{- range $name, $legend := $panel.lines }}
    {{- $query := get $queries $name | replace "SERIES" (printf "%s,model_name=~\"$model\"" $release) }}
    {{- $targets = append $targets (dict "refId" $name "expr" $query "legendFormat" (print "{{model_name}} " $legend | trim)) }}
  {{- end }}
  {{- $panels = append $panels (dict
        "id" (add1 $i) "type" "timeseries" "title" $panel.title "datasource" $source "targets" $targets
        "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
        "gridPos" (dict "x" (mod $i 3 | mul 8) "y" (div $i 3 | mul 8) "w" 8 "h" 8)) }}
{{- end }}
{{- $variables := list
      (dict "name" "datasource" "label" "Data source" "type" "datasource" "query" "prometheus")
      (dict "name" "model" "label" "Model" "type" "query" "datasource" $source "refresh" 2 "multi" true
            "includeAll" true "allValue" ".*" "query" (printf "label_values(ballast:workers{%s}, model_name)" $release)) }}
{{- $id := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- $dashboard := dict
      "uid" (sha256sum $id | trunc 16) "title" (printf "Ballast: %s" $id) "schemaVersion" 39 "refresh" "30s"
      "time" (dict "from" "now-1h" "to" "now") "templating" (dict "list" $variables) "panels" $panels }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ballast.name" . }}-dashboard
  labels:
    {{- merge (include "ballast.labels" (dict "root" $) | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  {{ .Release.Namespace }}-{{ include "ballast.name" . }}.json: |
    {{- toPrettyJson $dashboard | nindent 4 }}
{{- end }}
