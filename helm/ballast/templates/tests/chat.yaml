{{- $own := dict "root" $ "component" "test" "settings" (omit .Values.router "affinity") "keys" (list "api") }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "ballast.name" . }}-test
  labels:
    {{- include "ballast.labels" $own | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "ballast.pod" $own | nindent 2 }}
  restartPolicy: Never
  containers:
    {{- range include "ballast.models" . | fromJsonArray }}
    - name: {{ quote .name }}
      {{- include "ballast.container" $own | nindent 6 }}
      command: [routerctl, chat]
      args:
        - --url=http://{{ include "ballast.name" $ }}:{{ int $.Values.service.port }}
        - --api-key-file=/etc/ballast/api
        {{ include "ballast.arg" (print "--model=" .servedName) }}
        - --max-tokens=8
        - Hello
      resources: {{ toJson $.Values.router.resources }}
      volumeMounts:
        - {name: keys, mountPath: /etc/ballast, readOnly: true}
    {{- end }}
  volumes:
    {{- include "ballast.keyVolume" $own | nindent 4 }}
