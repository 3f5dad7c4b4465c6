from cake.core.control_files.approved import ApprovedState

Guard = ApprovedState
