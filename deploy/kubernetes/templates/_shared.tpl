{{- define "agentstated.labels" -}}
app.kubernetes.io/name: agentstated
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* What all of our containers have. The DaemonSet leaves alone each pod with a container of this name. */}}
{{- define "agentstated.container" -}}
name: agentstated
image: {{ required "set image to the one that deploy/Dockerfile builds" .root.Values.image | quote }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsUser: {{ int .user }}
  runAsGroup: {{ int .user }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  capabilities:
    drop: [ALL]
    {{- with .capabilities }}
    add: {{ toJson . }}
    {{- end }}
  {{- if int .user }}
  runAsNonRoot: true
  {{- end }}
{{- end }}

{{- define "agentstated.mounts" -}}
- {name: agentstated-settings, mountPath: /etc/agentstated, readOnly: true}
- {name: agentstated-key, mountPath: /run/secrets/agentstated, readOnly: true}
- {name: agentstated-state, mountPath: /var/lib/agentstated}
- {name: agentstated-tmp, mountPath: /tmp}
{{- end }}

{{/* All but agentstated-state. */}}
{{- define "agentstated.volumes" -}}
- name: agentstated-settings
  configMap: {name: {{ .Release.Name }}-settings}
- name: agentstated-key
  secret:
    secretName: {{ required "set keySecret" .Values.keySecret | quote }}
    # Without this entry the pod does not start, rather than seal to a key that is lost with it.
    items: [{key: key, path: key}]
- name: agentstated-tmp
  emptyDir: {}
{{- end }}

{{- define "agentstated.env" -}}
{{- if not (hasPrefix "s3://" .Values.store) }}
{{- fail "set store to a bucket, such as s3://my-bucket/agents: a folder would be lost with its pod" }}
{{- end -}}
- {name: AGENTSTATED_STORE, value: {{ quote .Values.store }}}
- {name: AGENTSTATED_CONFIG, value: /etc/agentstated/config.toml}
- {name: AGENTSTATED_STATE_DIR, value: /var/lib/agentstated/state}
- {name: AGENTSTATED_SECRETS_KEY_FILE, value: /run/secrets/agentstated/key}
{{- end }}
