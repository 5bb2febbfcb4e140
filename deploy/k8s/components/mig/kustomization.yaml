# Asks for one MIG slice in place of a whole GPU, where the device plugin's strategy is "mixed".
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: warpline}
    patch: |-
      - op: move
        from: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1mig-1g.10gb
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: warpline, namespace: warpline}
      spec:
        template:
          spec:
            containers:
              - name: server
                env: [{name: MAX_WEIGHTS_BYTES, value: auto}]
                # Seven slices share one GPU's part of the node.
                resources:
                  requests: {cpu: "2"}
