"""The public calls that may use Ray or MLflow. Each imports them only once its arguments are known to be good."""
