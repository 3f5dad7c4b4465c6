"""Takes out changes to control files that no mount could prevent, such as a new one."""
