{{- if .Values.prune.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-prune
  labels: {{- include "agentstated.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.prune.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .Release.Name }}-prune
  labels: {{- include "agentstated.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.prune.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: {{ .Release.Name }}-prune
          imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
          containers:
            - args: [prune, --all-hosts]
              {{- include "agentstated.container" (dict "root" . "user" 65534) | nindent 14 }}
              {{- with .Values.prune.credentialsSecret | default .Values.credentialsSecret }}
              envFrom: [{secretRef: {name: {{ quote . }}}}]
              {{- end }}
              env: {{- include "agentstated.env" . | nindent 16 }}
              resources: {{ toJson .Values.prune.resources }}
              volumeMounts: {{- include "agentstated.mounts" . | nindent 16 }}
          volumes: {{- include "agentstated.volumes" . | nindent 12 }}
            - {name: agentstated-state, emptyDir: {}}
{{- end }}
