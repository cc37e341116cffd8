{{- $name := include "ballast.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $data := dict }}
{{- range $kind, $key := .Values.keys }}
  {{- if and $key.value $key.existingSecret }}
    {{- fail (printf "keys.%s has both a value and an existingSecret" $kind) }}
  {{- else if hasKey $data $key.entry | and (not $key.existingSecret) }}
    {{- fail (printf "keys.%s.entry is that of another key" $kind) }}
  {{- else if $key.value }}
    {{- $_ := set $data $key.entry (b64enc $key.value) }}
  {{- else if and (not $key.existingSecret) (ne $kind "hub") }}
    {{- $_ := set $data $key.entry (get $kept $key.entry | default (randAlphaNum 40 | b64enc)) }}
  {{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "ballast.labels" (dict "root" $) | nindent 4 }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
