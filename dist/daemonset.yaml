# NOT RUN: no test applies this to a cluster.
#
# Without systemd, a pod's restart ends the stdio sessions that its agent relays, and leaves the node
# unguarded meanwhile. Where you enforce, install the package on the node instead.
apiVersion: v1
kind: ConfigMap
metadata: {name: mcpward, namespace: kube-system}
data:
  policy.yaml: |
    name: This cluster
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: mcpward, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: mcpward}
  template:
    metadata:
      labels: {app: mcpward}
    spec:
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      tolerations: [{operator: Exists}]
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: mcpward
          # Built from the Containerfile, and pushed to a registry of yours.
          image: mcpward
          args:
            - run
            - --observe
            - --policy=/etc/mcpward/policy.yaml
            - --events=-
            - --metrics=127.0.0.1:9464
          securityContext: {privileged: true}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          startupProbe:
            httpGet: {host: 127.0.0.1, port: 9464, path: /health}
            failureThreshold: 12
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9464, path: /health}
            failureThreshold: 6
          volumeMounts:
            - {name: policy, mountPath: /etc/mcpward, readOnly: true}
            - {name: state, mountPath: /var/lib/mcpward}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
      volumes:
        - {name: policy, configMap: {name: mcpward}}
        - {name: state, hostPath: {path: /var/lib/mcpward, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
