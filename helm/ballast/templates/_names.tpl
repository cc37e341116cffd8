{{/* Takes [text, length]. Makes a DNS label of it; one that is cut ends in a hash, so that it stays distinct. */}}
{{- define "ballast.label" -}}
{{- $label := regexReplaceAll "[^a-z0-9]+" (lower (first .)) "-" | trimAll "-" -}}
{{- if or (not $label) (gt (len $label) (last .)) -}}
{{- $label = printf "%s-%s" (trunc (sub (last .) 7 | int) $label) (first . | sha256sum | trunc 6) | trimAll "-" -}}
{{- end -}}
{{- $label -}}
{{- end }}

{{/* A Service's name must start with a letter, and a release's need not. */}}
{{- define "ballast.name" -}}
{{- $name := .Release.Name -}}
{{- if not (regexMatch "^ballast" $name) }}{{ $name = printf "ballast-%s" $name }}{{ end -}}
{{- include "ballast.label" (list $name 40) -}}
{{- end }}

{{- define "ballast.workerName" -}}
{{ include "ballast.name" .root }}-worker-{{ .model.name }}
{{- end }}

{{/* Takes {root, component, model}, of which only root is needed. */}}
{{- define "ballast.selector" -}}
app.kubernetes.io/name: ballast
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .model }}
ballast/model: {{ quote .name }}
{{- end }}
{{- end }}

{{- define "ballast.labels" -}}
{{ include "ballast.selector" . }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The labels that Prometheus gives to this release's series. */}}
{{- define "ballast.series" -}}
namespace={{ quote .Release.Namespace }},service={{ include "ballast.name" . | quote }}
{{- end }}
