{{- /* For each service: its ports, its settings, and its files in the cluster's Secret. */}}
{{- $services := dict
  "api" (dict
    "ports" (dict "grpc" 7420 "http" 7424 "previews" 7425)
    "settings" (dict "api_listen" "0.0.0.0:7420")
    "secrets" (list "api-token" "api-key"))
  "e2b" (dict
    "ports" (dict "e2b" 7426)
    "settings" (dict "e2b_listen" "0.0.0.0:7426" "api_address" (printf "%s:7420" (include "skerry.host" (list $ "api")))))
  "controller" (dict
    "ports" (dict "grpc" 7421)
    "settings" (dict "controller_listen" "0.0.0.0:7421" "object_store_url" .Values.objectStore.url)
    "secrets" (list "controller-token"))
  "credential" (dict
    "ports" (dict "grpc" 7423)
    "settings" (dict "credential_listen" "0.0.0.0:7423")
    "secrets" (list "master-key" "authority"))
}}
{{- range $name, $service := $services }}
{{- $values := get $.Values $name }}
{{- if $values.replicas }}
{{- $it := list $ $name }}
{{- $isPublic := hasKey $values "service" }}
{{- $hasTls := and $isPublic $.Values.tls.secretName }}
{{- $settings := $service.settings }}
{{- if $hasTls }}
{{- $settings = merge (dict "tls_certificate" "/etc/skerry/tls/tls.crt" "tls_key" "/etc/skerry/tls/tls.key") $settings }}
{{- if $.Values.tls.hasAuthority }}
{{- $_ := set $settings "ca_file" "/etc/skerry/tls/ca.crt" }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "skerry.metadata" $it | nindent 2 }}
  annotations: {{ $values.serviceAccountAnnotations | default dict | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "skerry.metadata" $it | nindent 2 }}
  {{- if $isPublic }}
  annotations: {{ toJson $values.service.annotations }}
  {{- end }}
spec:
  {{- if $isPublic }}
  type: {{ $values.service.type }}
  {{- else }}
  # Callers are given every replica's address. Of the controllers, only the leader answers.
  clusterIP: None
  {{- end }}
  selector:
    {{- include "skerry.selector" $it | nindent 4 }}
  ports:
    {{- range $port, $number := $service.ports }}
    - {name: {{ $port }}, port: {{ $number }}, targetPort: {{ $port }}}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "skerry.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "skerry.selector" $it | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "skerry.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "skerry.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "skerry.selector" $it | nindent 8 }}
    spec:
      {{- include "skerry.pod" (list $ $.Values.control) | nindent 6 }}
      serviceAccountName: {{ include "skerry.name" $it }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "skerry.selector" $it | nindent 14 }}
        {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "skerry.image" $ | nindent 10 }}
          args: [serve, {{ $name }}]
          env:
            {{- include "skerry.env" (list $ $settings) | trim | nindent 12 }}
            {{- if ne $name "e2b" }}
            - name: SKERRY_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: {{ quote $.Values.database.secretName }}
                  key: {{ quote $.Values.database.secretKey }}
            {{- end }}
          {{- if eq $name "controller" }}
            {{- with $.Values.objectStore.endpoint }}
            - {name: AWS_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- with $.Values.objectStore.region }}
            - {name: AWS_REGION, value: {{ quote . }}}
            {{- end }}
          {{- with $.Values.objectStore.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          {{- end }}
          ports:
            - {{ include "skerry.metricsPort" $name }}
            {{- range $port, $number := $service.ports }}
            - {name: {{ $port }}, containerPort: {{ $number }}}
            {{- end }}
          {{- include "skerry.probes" $name | nindent 10 }}
          {{- if $isPublic }}
          # New connections go on arriving until every proxy has heard that the pod is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          {{- end }}
          resources: {{ toJson $values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: run, mountPath: /run}
            - {name: home, mountPath: /var/lib/skerry}
            - {name: files, mountPath: /etc/skerry/files, readOnly: true}
            {{- if $service.secrets }}
            - {name: cluster, mountPath: /etc/skerry/cluster, readOnly: true}
            {{- end }}
            {{- if $hasTls }}
            - {name: tls, mountPath: /etc/skerry/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: run, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: home, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        - {{ include "skerry.filesVolume" $ }}
        {{- with $service.secrets }}
        - name: cluster
          secret:
            secretName: {{ quote $.Values.clusterSecret }}
            defaultMode: 0440
            items:
              {{- range . }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
        {{- if $hasTls }}
        - name: tls
          secret: {secretName: {{ quote $.Values.tls.secretName }}, defaultMode: 0440}
        {{- end }}
{{- end }}
{{- end }}
