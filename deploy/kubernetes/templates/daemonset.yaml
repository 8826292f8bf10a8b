{{- if .Values.daemonSet.enabled }}
{{- $set := .Values.daemonSet }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "agentstated.labels" . | nindent 4 }}
  annotations: {{ toJson $set.serviceAccountAnnotations }}
---
# It asks which of a pod's containers is the first. It cannot list, watch or change anything.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}
  labels: {{- include "agentstated.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}
  labels: {{- include "agentstated.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Namespace }}-{{ .Release.Name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "agentstated.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "agentstated.labels" . | nindent 6 }}
      app.kubernetes.io/component: daemon
  template:
    metadata:
      labels: {{- include "agentstated.labels" . | nindent 8 }}
        app.kubernetes.io/component: daemon
      annotations:
        checksum/settings: {{ .Values.settings | sha256sum | quote }}
    spec:
      hostPID: true
      serviceAccountName: {{ .Release.Name }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $set.nodeSelector }}
      tolerations: {{ toJson $set.tolerations }}
      priorityClassName: {{ $set.priorityClassName | quote }}
      securityContext:
        # The default profiles keep a container from looking into any other.
        appArmorProfile: {type: Unconfined}
        seLinuxOptions: {type: spc_t}
      containers:
        - args: [daemon, --wait-for-engine]
          {{- $capabilities := list "SYS_PTRACE" "DAC_OVERRIDE" "CHOWN" "FOWNER" "KILL" }}
          {{- include "agentstated.container" (dict "root" . "user" 0 "capabilities" $capabilities) | nindent 10 }}
          {{- with .Values.credentialsSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          env: {{- include "agentstated.env" . | nindent 12 }}
            - {name: AGENTSTATED_NRI_SOCKET, value: /run/nri/nri.sock}
            - {name: AGENTSTATED_HOST_ID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: AGENTSTATED_METRICS_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: AGENTSTATED_METRICS_PORT, value: {{ int $set.metricsPort | quote }}}
            # The CronJob prunes, for all nodes.
            - {name: AGENTSTATED_RETENTION_PRUNE_EVERY, value: 0s}
          ports:
            - {name: metrics, containerPort: {{ int $set.metricsPort }}}
          readinessProbe:
            exec: {command: [agentstated, status]}
            periodSeconds: 20
            timeoutSeconds: 10
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          # It asks only for an answer: a restart would not mend a store that is down.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            terminationGracePeriodSeconds: 1
          resources: {{ toJson $set.resources }}
          volumeMounts: {{- include "agentstated.mounts" . | nindent 12 }}
            - {name: nri, mountPath: /run/nri, readOnly: true}
      volumes: {{- include "agentstated.volumes" . | nindent 8 }}
        - name: agentstated-state
          hostPath: {path: {{ quote $set.stateDir }}, type: DirectoryOrCreate}
        # The folder, since containerd makes a new socket at each start.
        - name: nri
          hostPath: {path: {{ quote $set.nriDir }}, type: DirectoryOrCreate}
{{- end }}
