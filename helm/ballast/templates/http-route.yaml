{{- if .Values.httpRoute.enabled }}
{{- if not .Values.httpRoute.parentRefs }}{{ fail "httpRoute.parentRefs must name a Gateway" }}{{ end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "ballast.name" . }}
  labels:
    {{- include "ballast.labels" (dict "root" $) | nindent 4 }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  hostnames: {{ toJson .Values.httpRoute.hostnames }}
  rules:
    - matches:
        {{- range .Values.publicPaths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        - {name: {{ include "ballast.name" . }}, port: {{ int .Values.service.port }}}
      {{- /* No limit: a gateway's default would cut a long stream. */}}
      timeouts: {request: 0s}
{{- end }}
