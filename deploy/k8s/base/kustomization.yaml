# Apply an overlay, not this: the overlays choose the back end and the nodes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - network-policy.yaml
  - disruption-budget.yaml
