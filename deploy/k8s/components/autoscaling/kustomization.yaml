# Needs the monitoring component, and prometheus-adapter with the rule in adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml]
patches:
  - target: {kind: Deployment, name: warpline}
    patch: |-
      # Otherwise each apply would undo the autoscaler's choice.
      - op: remove
        path: /spec/replicas
