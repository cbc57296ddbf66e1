"""Shows a results folder in MLflow. The journal has every result, and MLflow holds a view of it.

`writer` starts and supervises `process`, in which a `mirror.Mirror` syncs a `store.MlflowStore` with the journal.
`names`, `run_content` and `overview` say what the runs hold, `logged_models` fills the Models tab, and `pages` leads
the UI to both. `database` and `embedded` look after the results folder's own mlflow.db. `ui` serves that database, and
`reader` reads a journal back from any store.
"""
