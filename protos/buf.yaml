version: v2
breaking:
  use:
    - FILE
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Google's AIPs return the resource itself, where buf wants a wrapper for each method.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
  ignore_only:
    # Internal fields have a comment only where the name leaves something unsaid.
    COMMENT_FIELD: [skerry/internal]
    COMMENT_MESSAGE: [skerry/internal]
    COMMENT_ONEOF: [skerry/internal]
