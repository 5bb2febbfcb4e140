apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: warpline
  namespace: warpline
spec:
  # Gives the series job="warpline".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: warpline
  podMetricsEndpoints:
    - {port: admin, path: /metrics, interval: 15s}
