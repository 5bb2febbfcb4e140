apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: warpline
  namespace: warpline
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: warpline
  # Rounded up to a whole pod.
  maxUnavailable: 10%
  # A pod on a broken GPU must not hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
