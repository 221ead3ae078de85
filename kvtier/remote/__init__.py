"""Other daemons: histories through S3, chunks in S3 and on peers, and the fleet's directory.

Only `server` imports this package. It plugs in through interfaces of the layers below, so a daemon
without S3 loads neither boto3 nor valkey.

| Folder      | Provides                          | For        |
|-------------|-----------------------------------|------------|
| `histories` | `BucketSync`, a `HistorySync`     | `history`  |
| `s3`        | `S3Backend`, a `Backend`          | `cache`    |
|             | `BucketLocator`, a `ChunkLocator` | `transfer` |
| `peers`     | `PeerSource`, a `ChunkSource`     | `cache`    |
|             | `FleetLocator`, a `ChunkLocator`  | `transfer` |
| `fleet`     | membership, routing and drains    | `server`   |

The bucket's conditional writes decide every conflict. The directory and the peers only make things
sooner, so any call to them may fail.
"""
