# Calls come from this namespace and from those labelled as clients. The server dials nobody.
# Probes come from the pod's own node, which a policy never blocks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warpline
  namespace: warpline
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: warpline
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              warpline/client: "true"
      ports:
        - port: 50051
