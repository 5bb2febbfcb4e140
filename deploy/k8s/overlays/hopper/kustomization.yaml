# H100 and H200.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/gpu]
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: warpline, namespace: warpline}
      spec:
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.compute.major: "9"
            containers:
              - name: server
                env: [{name: MAX_WEIGHTS_BYTES, value: 64GiB}]
