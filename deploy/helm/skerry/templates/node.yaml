{{- define "skerry.nodeEnv" -}}
{{- include "skerry.env" (list . (dict "home" .Values.node.home "dataplane_listen" "0.0.0.0:7422")) | trim }}
- name: SKERRY_NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- {name: SKERRY_DATAPLANE_ADVERTISE, value: "$(POD_IP):7422"}
{{- end }}

{{- /* Kubernetes lets only a privileged container make mounts that outlast it. */}}
{{- define "skerry.privileged" -}}
securityContext: {privileged: true, readOnlyRootFilesystem: true}
{{- end }}

{{- define "skerry.capabilities" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  capabilities: {drop: [ALL], add: {{ toJson . }}}
{{- end }}

{{- /* It starts as root only to become that service's user, and sees only that service's state. */}}
{{- define "skerry.unprivileged" -}}
{{- include "skerry.capabilities" (list "SETGID" "SETUID") }}
volumeMounts:
  - {name: run, mountPath: /run, mountPropagation: HostToContainer}
  - {name: home, mountPath: {{ (first .).Values.node.home }}/services/{{ last . }}, subPath: services/{{ last . }}}
  - {name: files, mountPath: /etc/skerry/files, readOnly: true}
{{- end }}

{{- $it := list $ "node" }}
{{- $home := .Values.node.home }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "skerry.metadata" $it | nindent 2 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "skerry.metadata" $it | nindent 2 }}
spec:
  updateStrategy: {{ toJson .Values.node.updateStrategy }}
  selector:
    matchLabels:
      {{- include "skerry.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "skerry.selector" $it | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: vm
    spec:
      {{- include "skerry.pod" (list $ .Values.node) | nindent 6 }}
      serviceAccountName: {{ include "skerry.name" $it }}
      terminationGracePeriodSeconds: {{ .Values.node.drainSeconds }}
      # A VM belongs to the machine, and not to the container that started it.
      hostPID: true
      securityContext: {runAsUser: 0, runAsGroup: 0}
      # These start in order, and stop in the reverse order once `leave` has stopped.
      initContainers:
        - name: node
          restartPolicy: Always
          {{- include "skerry.image" $ | nindent 10 }}
          args: [serve, node, --ready-file, /tmp/ready]
          env:
            {{- include "skerry.nodeEnv" $ | nindent 12 }}
          # A machine's first start builds the guest.
          startupProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 2
            failureThreshold: 900
          resources: {requests: {cpu: 10m, memory: 96Mi}}
          {{- include "skerry.privileged" $ | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run, mountPropagation: Bidirectional}
            - {name: home, mountPath: {{ $home }}, mountPropagation: Bidirectional}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: devices, mountPath: /dev}
            - {name: tmp, mountPath: /tmp}
            - {name: files, mountPath: /etc/skerry/files, readOnly: true}
            - {name: cluster, mountPath: /etc/skerry/cluster, readOnly: true}
        {{- range $name := list "volume" "network" "dataplane" "gateway" "template" "vm" }}
        - name: {{ $name }}
          restartPolicy: Always
          {{- include "skerry.image" $ | nindent 10 }}
          args: [serve, {{ $name }}]
          env:
            {{- include "skerry.nodeEnv" $ | nindent 12 }}
          ports:
            - {{ include "skerry.metricsPort" $name }}
            {{- if eq $name "dataplane" }}
            - {name: guests, containerPort: 7422}
            {{- end }}
          {{- include "skerry.probes" $name | nindent 10 }}
          resources: {{ toJson $.Values.node.resources }}
          {{- if eq $name "volume" }}
          {{- include "skerry.capabilities" (list "CHOWN" "DAC_OVERRIDE") | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run, mountPropagation: HostToContainer}
            - {name: home, mountPath: {{ $home }}, mountPropagation: HostToContainer}
          {{- else if eq $name "network" }}
          {{- include "skerry.privileged" $ | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run, mountPropagation: Bidirectional}
          {{- else if eq $name "dataplane" }}
          {{- include "skerry.privileged" $ | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run, mountPropagation: HostToContainer}
            - {name: home, mountPath: {{ $home }}, mountPropagation: Bidirectional}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
          {{- else }}
          {{- include "skerry.unprivileged" (list $ $name) | nindent 10 }}
          {{- end }}
        {{- end }}
      containers:
        # The hook has a container of its own, or a service that failed a probe would set it off.
        - name: leave
          {{- include "skerry.image" $ | nindent 10 }}
          command: [sleep, infinity]
          env:
            {{- include "skerry.nodeEnv" $ | nindent 12 }}
          {{- if .Values.node.drainOnShutdown }}
          lifecycle:
            preStop:
              exec: {command: [skerry, node, leave]}
          {{- end }}
          resources: {requests: {cpu: 10m, memory: 16Mi}}
          {{- include "skerry.unprivileged" (list $ "vm") | nindent 10 }}
      volumes:
        - {name: home, hostPath: {path: {{ $home }}, type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: /run/skerry-node, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        - {name: tmp, emptyDir: {}}
        - {{ include "skerry.filesVolume" $ }}
        - name: cluster
          secret:
            secretName: {{ quote .Values.clusterSecret }}
            defaultMode: 0400
            items:
              - {key: node-token, path: node-token}
