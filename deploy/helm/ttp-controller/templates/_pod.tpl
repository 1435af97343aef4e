{{- define "ttp.labels" -}}
app.kubernetes.io/name: ttp-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ttp.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Takes a list of the chart's context and the component. */}}
{{- define "ttp.workload" -}}
{{- $component := last . }}
{{- with first . -}}
selector:
  matchLabels:
    {{- include "ttp.labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
template:
  metadata:
    labels:
      {{- include "ttp.labels" . | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
    annotations:
      prometheus.io/scrape: "true"
      prometheus.io/port: "29401"
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    terminationGracePeriodSeconds: {{ int .Values.graceSeconds }}
    securityContext:
      runAsNonRoot: true
      runAsUser: {{ int .Values.user }}
      runAsGroup: {{ int .Values.user }}
      seccompProfile: {type: RuntimeDefault}
    nodeSelector: {{ toJson .Values.nodeSelector }}
    tolerations: {{ toJson .Values.tolerations }}
    affinity:
      podAntiAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "ttp.labels" . | nindent 18 }}
    containers:
      - name: controller
        image: {{ required "set image to one built from deploy/Dockerfile" .Values.image | quote }}
        command: [ttp-controller]
        env:
          - name: POD_IP
            valueFrom: {fieldRef: {fieldPath: status.podIP}}
          - name: TTP_SECRET
            valueFrom:
              secretKeyRef:
                name: {{ required "set secret to the name of a Secret with the key TTP_SECRET" .Values.secret | quote }}
                key: TTP_SECRET
          - {name: TTP_LISTEN, value: "[$(POD_IP)]:29400"}
          - {name: TTP_METRICS_LISTEN, value: "[$(POD_IP)]:29401"}
          - {name: TTP_LOG_FORMAT, value: json}
          {{- $settings := dict "run_dir" (.Values.runDir | default (printf "%s/%s" .Values.mountPath .Release.Name)) }}
          {{- if eq $component "first" }}
          {{- /* Its name outlasts the pod, so a restart is known for the same controller. */}}
          {{- $_ := set $settings "advertise" (include "ttp.host" .) }}
          {{- $_ := set $settings "world_size" (required "set worldSize to the number of ranks" (int .Values.worldSize | default "")) }}
          {{- else }}
          {{- $_ := set $settings "backup_of" (printf "%s:29400" (include "ttp.host" .)) }}
          {{- end }}
          {{- range $name, $value := merge $settings .Values.settings (dict "page_listen" "127.0.0.1:29402") }}
          - name: {{ printf "TTP_%s" (upper $name) | replace "-" "_" | quote }}
            value: {{ kindIs "string" $value | ternary (toString $value) (kindIs "slice" $value | ternary (join "," $value) (toJson $value)) | replace "$" "$$" | quote }}
          {{- end }}
        ports:
          - {name: grpc, containerPort: 29400}
          - {name: metrics, containerPort: 29401}
        {{- /* It verifies the newest checkpoint before it answers. */}}
        startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 900}
        readinessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 6}
        livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 6, failureThreshold: 6}
        resources: {{ toJson .Values.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: run, mountPath: {{ .Values.mountPath | quote }}}
    volumes:
      - name: run
        persistentVolumeClaim:
          claimName: {{ required "set claim to a ReadWriteMany claim that the ranks share" .Values.claim | quote }}
{{- end }}
{{- end }}
