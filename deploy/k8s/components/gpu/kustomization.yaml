# What the GPU overlays share.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: warpline}
    patch: |-
      # Without this, a pod that was given no GPU would serve from the CPU.
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --backend=cuda
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        value: 1
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
