{{- $routers := dict "root" $ "component" "router" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ballast.name" . }}
  labels:
    {{- include "ballast.labels" $routers | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
  selector:
    {{- include "ballast.selector" $routers | nindent 4 }}
---
{{- /* Workers dial every address of this name. It has the routers that are not ready, since a router is ready only once
       a worker has joined it, and those that are stopping, whose streams still need workers. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ballast.name" . }}-link
  labels:
    {{- include "ballast.labels" (dict "root" $ "component" "link") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - {name: link, port: 8001, targetPort: link}
  selector:
    {{- include "ballast.selector" $routers | nindent 4 }}
