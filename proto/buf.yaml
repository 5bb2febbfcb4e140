version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  # Other people's protocols, whose names we cannot choose.
  ignore:
    - grpc
    - inference
