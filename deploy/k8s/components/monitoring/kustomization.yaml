# Needs the Prometheus Operator. Grafana's sidecar finds the dashboard by its label.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
  - network-policy.yaml
  - alerts.yaml
configMapGenerator:
  - name: warpline-dashboard
    namespace: warpline
    files: [warpline-dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
