{{- range $name, $given := .Values.agents }}
{{- $agent := mergeOverwrite (deepCopy $.Values.agentDefaults) $given }}
{{- $_ := required (printf "set agents.%s.container.image" $name) $agent.container.image }}
{{- $pod := include "agentstated.agentPod" (dict "root" $ "name" $name "agent" $agent) | trim }}
{{- $version := get (dict "Job" "batch/v1" "Deployment" "apps/v1" "Pod" "v1") $agent.kind }}
---
apiVersion: {{ required (printf "agents.%s.kind must be Job, Deployment or Pod" $name) $version }}
kind: {{ $agent.kind }}
metadata:
  name: {{ quote $name }}
  labels: {{- include "agentstated.labels" $ | nindent 4 }}
spec:
{{- if eq $agent.kind "Pod" }}
  {{- $pod | nindent 2 }}
{{- else }}
  {{- if eq $agent.kind "Deployment" }}
  # Two pods at once would make two branches.
  strategy: {type: Recreate}
  selector:
    matchLabels: {agent: {{ quote $name }}}
  {{- end }}
  template:
    metadata:
      labels: {agent: {{ quote $name }}}
    spec: {{- $pod | nindent 6 }}
{{- end }}
{{- end }}
