apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warpline-metrics
  namespace: warpline
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: warpline
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              warpline/monitor: "true"
      ports:
        - port: 9090
