{{/* Most of these take (list $ NAME), where NAME is a service's or "node". */}}

{{- define "skerry.name" -}}
{{ (first .).Release.Name | trunc 52 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "skerry.selector" -}}
app.kubernetes.io/name: skerry
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "skerry.metadata" -}}
name: {{ include "skerry.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "skerry.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "skerry.host" -}}
{{ include "skerry.name" . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{/* What every pod has. It takes (list $ VALUES), where VALUES say where the pod may run. */}}
{{- define "skerry.pod" -}}
automountServiceAccountToken: false
# Otherwise a Service named skerry-api would set variables that begin as settings do.
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with last . }}
nodeSelector: {{ merge (dict "kubernetes.io/arch" "amd64") (.nodeSelector | default dict) | toJson }}
tolerations: {{ toJson .tolerations }}
priorityClassName: {{ quote .priorityClassName }}
{{- end }}
{{- end }}

{{- define "skerry.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* It takes (list $ SETTINGS), and adds those that every service has. */}}
{{- define "skerry.env" -}}
{{- $ := first . }}
{{- $own := merge (dict
  "cluster_secrets" "/etc/skerry/cluster"
  "metrics_listen" "0.0.0.0:7430"
  "controller_address" (printf "%s:7421" (include "skerry.host" (list $ "controller")))
  "credential_address" (printf "%s:7423" (include "skerry.host" (list $ "credential")))
) (last .) }}
{{- $reserved := list "database_url" "node_name" "dataplane_advertise" "http_listen" "preview_listen" }}
{{- range $name := concat $reserved (keys $own) }}
{{- if hasKey $.Values.settings $name }}
{{- fail (printf "settings.%s is set by the chart; values.yaml has what can be changed" $name) }}
{{- end }}
{{- end }}
{{- range $name, $value := $own }}
- {name: SKERRY_{{ upper $name }}, value: {{ quote $value }}}
{{- end }}
{{- range $name, $value := $.Values.settings }}
{{- /* Kubernetes would expand $(NAME), and Helm would print a large number as 1e+06. */}}
- name: SKERRY_{{ upper $name }}
  value: {{ kindIs "string" $value | ternary (toString $value) (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- with $.Values.tracesEndpoint }}
- {name: OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, value: {{ quote . }}}
{{- end }}
{{- end }}

{{/* These two take a service's name. */}}
{{- define "skerry.metricsPort" -}}
{{- $ports := dict "api" 7430 "controller" 7431 "credential" 7432 "e2b" 7433 "vm" 7434
  "template" 7435 "volume" 7436 "network" 7437 "dataplane" 7438 "gateway" 7439 -}}
{name: mon-{{ . }}, containerPort: {{ get $ports . }}}
{{- end }}

{{- define "skerry.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: mon-{{ . }}}
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: mon-{{ . }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: mon-{{ . }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{- define "skerry.filesVolume" -}}
{{- with .Values.filesConfigMap -}}
{name: files, configMap: {name: {{ quote . }}}}
{{- else -}}
{name: files, emptyDir: {}}
{{- end }}
{{- end }}
