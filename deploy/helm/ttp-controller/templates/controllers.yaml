apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "ttp.labels" . | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "ttp.labels" . | nindent 4 }}
    app.kubernetes.io/component: first
  ports:
    - {name: grpc, port: 29400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "ttp.labels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name | quote }}
  {{- include "ttp.workload" (list . "first") | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ printf "%s-backup" .Release.Name | quote }}
  labels:
    {{- include "ttp.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.backups }}
  {{- include "ttp.workload" (list . "backup") | nindent 2 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "ttp.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "ttp.labels" . | nindent 6 }}
