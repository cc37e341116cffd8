{{- if .Values.disruptionBudgets.enabled }}
{{- $groups := dict (printf "%s-router" (include "ballast.name" .)) (dict "root" $ "component" "router") }}
{{- range include "ballast.models" . | fromJsonArray }}
{{- $workers := dict "root" $ "component" "worker" "model" . }}
{{- $_ := set $groups (include "ballast.workerName" $workers) $workers }}
{{- end }}
{{- range $name, $group := $groups }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels:
    {{- include "ballast.labels" $group | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "ballast.selector" $group | nindent 6 }}
{{- end }}
{{- end }}
