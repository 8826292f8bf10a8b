{{/* The spec of a pod with an agent and its sidecar. It takes `root`, `name` and `agent`. */}}
{{- define "agentstated.agentPod" -}}
{{- $agent := .agent }}
{{- $paths := concat (list $agent.home $agent.workdir "/tmp") $agent.extraPaths | uniq }}
{{- $mounts := list }}
{{- range $index, $path := $paths }}
{{- $mounts = append $mounts (dict "name" (printf "agent-%d" $index) "mountPath" $path) }}
{{- end }}
{{- $env := prepend ($agent.container.env | default list) (dict "name" "HOME" "value" $agent.home) }}
{{- $envFrom := $agent.container.envFrom | default list }}
{{- with $agent.secret }}
{{- $envFrom = append $envFrom (dict "secretRef" (dict "name" .)) }}
{{- end }}
{{- $defaults := dict "name" "agent" "workingDir" $agent.workdir }}
{{- with omit $agent.pod "volumes" "securityContext" }}
{{ toYaml . }}
{{- end }}
{{- if not $agent.pod.restartPolicy }}
restartPolicy: {{ eq $agent.kind "Deployment" | ternary "Always" "Never" }}
{{- end }}
{{- if not $agent.pod.imagePullSecrets }}
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
{{- end }}
securityContext: {{ merge (dict "runAsUser" (int $agent.user) "runAsGroup" (int $agent.user)) ($agent.pod.securityContext | default dict) | toJson }}
containers:
  - {{ merge (dict "env" $env "envFrom" $envFrom "volumeMounts" (concat $mounts ($agent.container.volumeMounts | default list))) $agent.container $defaults | toJson }}
initContainers:
  {{- range $agent.initContainers }}
  - {{ merge (dict "volumeMounts" (concat $mounts (.volumeMounts | default list))) . (dict "workingDir" $agent.workdir) | toJson }}
  {{- end }}
  # It comes last, so that it restores over what the others have prepared.
  - restartPolicy: Always
    {{- include "agentstated.container" (dict "root" .root "user" $agent.user) | nindent 4 }}
    args:
      - sidecar
      - --root=/pod
      - --ready-file=/tmp/ready
      - {{ printf "--workspace=%s/%s" .root.Release.Namespace ($agent.workspace | default .name) | quote }}
      {{- with $agent.restore }}
      - {{ printf "--restore=%s" . | quote }}
      {{- end }}
      {{- range $agent.args }}
      - {{ quote . }}
      {{- end }}
    envFrom:
      {{- with .root.Values.credentialsSecret }}
      - secretRef: {name: {{ quote . }}}
      {{- end }}
      {{- range $envFrom }}
      - {{ merge (dict "prefix" (printf "AGENT_%s" (.prefix | default ""))) . | toJson }}
      {{- end }}
    env: {{- include "agentstated.env" .root | nindent 6 }}
      - {name: AGENTSTATED_HOST_ID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      {{- range $env }}
      - {{ merge (dict "name" (printf "AGENT_%s" .name)) . | toJson }}
      {{- end }}
    startupProbe:
      exec: {command: [test, -e, /tmp/ready]}
      periodSeconds: 1
      timeoutSeconds: 5
      failureThreshold: {{ int $agent.restoreSeconds }}
    resources: {{ toJson $agent.sidecarResources }}
    volumeMounts: {{- include "agentstated.mounts" . | nindent 6 }}
      {{- range $mounts }}
      - {name: {{ .name }}, mountPath: {{ printf "/pod%s" .mountPath | quote }}}
      {{- end }}
volumes: {{- include "agentstated.volumes" .root | nindent 2 }}
  - {name: agentstated-state, emptyDir: {}}
  {{- range $mounts }}
  - {name: {{ .name }}, emptyDir: {}}
  {{- end }}
  {{- range $agent.pod.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
