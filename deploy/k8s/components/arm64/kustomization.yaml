# For an image built on Arm, and nodes such as GH200 and GB200.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: warpline, namespace: warpline}
      spec:
        template:
          spec:
            nodeSelector:
              kubernetes.io/arch: arm64
