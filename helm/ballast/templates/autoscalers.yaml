{{- $queries := .Files.Get "files/queries.yaml" | fromYaml }}
{{- range $m := include "ballast.models" . | fromJsonArray }}
{{- if $m.autoscaling.enabled }}
{{- $workers := dict "root" $ "component" "worker" "model" $m }}
{{- $series := printf "%s,model_name=%q" (include "ballast.series" $) $m.servedName }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- /* KEDA puts "keda-hpa-" before it, and uses that as a label. */}}
  name: {{ include "ballast.label" (list (include "ballast.workerName" $workers) 54) }}
  labels:
    {{- include "ballast.labels" $workers | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "ballast.workerName" $workers }}
  minReplicaCount: {{ max 1 $m.replicas }}
  maxReplicaCount: {{ int $m.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int $m.autoscaling.scaleDownSeconds }}
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
  {{- /* Each query is a total, which its threshold divides into a number of replicas. The largest wins. */}}
  triggers:
    {{- range $name := list "openRequests" "waitingRequests" "reservedShare" }}
    - type: prometheus
      name: {{ kebabcase $name }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs prometheusUrl" $.Values.prometheusUrl | quote }}
        query: {{ printf "sum(%s)" (get $queries $name | replace "SERIES" $series) | quote }}
        threshold: {{ get $m.autoscaling $name | toJson | quote }}
    {{- end }}
{{- end }}
{{- end }}
