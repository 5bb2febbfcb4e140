apiVersion: v1
kind: Namespace
metadata:
  name: warpline
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcement sees only pods. This reports a Deployment's faults when it is applied.
    pod-security.kubernetes.io/warn: restricted
