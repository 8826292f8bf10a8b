apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels: {{- include "agentstated.labels" . | nindent 4 }}
data:
  config.toml: {{ quote .Values.settings }}
