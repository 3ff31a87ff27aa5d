"""The view model: plain data for the front end, the same in the widget and in the HTML file."""
