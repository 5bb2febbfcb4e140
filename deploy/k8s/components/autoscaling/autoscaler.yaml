apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: warpline
  namespace: warpline
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: warpline}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: warpline_queue_microseconds}
        target: {type: AverageValue, averageValue: "130"}
  # Queue time grows far faster than load, so a step in proportion to it would overshoot. Each
  # period lets a pod start, be found by clients and show in the metric.
  behavior:
    scaleUp:
      policies: [{type: Percent, value: 50, periodSeconds: 180}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Percent, value: 10, periodSeconds: 180}]
