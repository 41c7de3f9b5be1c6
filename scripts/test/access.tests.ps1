# install.ps1 -AllowGroup and -AdministratorsOnly.

$LocalGroup, $DomainGroup = 'S-1-5-21-1-2-3000000000-1002', 'S-1-5-21-7-8-9-2001'

# What the driver read when it was loaded.
function Get-AdmittedGroup { $Windows.Loaded.AllowedGroup }

Test-Case 'by default only administrators are admitted, and install says how to change that' {
    Assert-Match (Install-Package) 'Only elevated.*-AllowGroup'
    Assert-Equal (Get-AdmittedGroup) ''
}

Test-Case 'a group is found however it is typed' {
    $spellings = [ordered] @{
        'rdma USERS' = $LocalGroup; ' "RDMA Users" ' = $LocalGroup; '.\RDMA Users' = $LocalGroup; 'lab-pc\rdma users' = $LocalGroup
        'corp\rdma users' = $DomainGroup; 'CORP/RDMA Users' = $DomainGroup; " $($DomainGroup.ToLower()) " = $DomainGroup
        'LAB-PC\Users' = 'S-1-5-32-545'; 'builtin\users' = 'S-1-5-32-545'; 'everyone' = 'S-1-1-0'
        "PR$([char] 0xDC)FER" = 'S-1-5-21-1-2-3000000000-1003'
    }
    foreach ($typed in $spellings.Keys) {
        Assert-Match (Install-Package -AllowGroup $typed) "Members of .* \($($spellings[$typed])\)"
        Assert-Equal ($LASTEXITCODE, (Get-AdmittedGroup)) (0, $spellings[$typed])
    }
}

Test-Case 'a SID that cannot be named is taken, and install says so' {
    $Windows.IsOffline = $true
    Assert-Refusal { Install-Package -AllowGroup 'CORP\RDMA Users' } 'cannot look up.*0x6FD.*give its SID'
    Assert-Match (Install-Package -AllowGroup $DomainGroup) 'cannot name now'
    Assert-Equal (Get-AdmittedGroup) $DomainGroup
}

Test-Case 'what is no usable group is explained, and changes nothing' {
    Install-Package -AllowGroup 'RDMA Users'
    foreach ($unknown in 'RDMA User', '', ' ', 'OTHER\Users', 'Us*', 'S-1-5', 'S-1-5-4294967296', 'S-1-1-0)(A;;GA;;;WD') {
        Assert-Refusal { Install-Package -AllowGroup $unknown } 'knows no group.*net localgroup'
    }
    'alice', 'LAB-PC', 'S-1-5-21-1-2-3000000000-1001' | ForEach-Object { Assert-Refusal { Install-Package -AllowGroup $_ } 'is not a group' }
    'administrators', 'Domain Admins' | ForEach-Object { Assert-Refusal { Install-Package -AllowGroup $_ } 'not elevated.*another group' }
    Assert-Refusal { Install-Package -AllowGroup Users -AdministratorsOnly } 'not both'
}

Test-Case 'an update keeps the group, -AdministratorsOnly takes it back, and uninstall leaves nothing' {
    $before = Get-Snapshot
    Install-Package -AllowGroup 'RDMA Users'
    Assert-Match (Install-Package (New-Package 'the next build')) 'Members of LAB-PC\\RDMA Users'
    Assert-Equal (Get-AdmittedGroup) $LocalGroup
    1..2 | ForEach-Object { Assert-Match (Install-Package -AdministratorsOnly) 'Only elevated'; Assert-Equal (Get-AdmittedGroup) '' }
    Install-Package -AllowGroup Users
    Uninstall-Package
    Assert-Equal (Get-Snapshot) $before
}

Test-Case 'the change applies although two devices share the driver' {
    Install-Package
    devcon.exe install "$Package/ibbus.inf" root\ibbus
    Install-Package -AllowGroup 'RDMA Users'
    Assert-Equal ((Get-AdmittedGroup), @($Windows.Devices | Where-Object Stack -Contains ibbusrs).Count) ($LocalGroup, 2)
}

Test-Case 'a change that a running program holds up is not called done, and the advice works' {
    Install-Package -AllowGroup 'RDMA Users'
    $Windows.Attached = $true
    Assert-Match (Install-Package -AdministratorsOnly) 'admits whom it did before', 'Close the programs'
    Assert-Equal ($LASTEXITCODE, (Get-AdmittedGroup)) (3010, $LocalGroup)
    $Windows.Attached = $false
    Install-Package -AdministratorsOnly
    Assert-Equal ($LASTEXITCODE, (Get-AdmittedGroup)) (0, '')
}

Test-Case 'the group applies after a restart that Windows asks for' {
    $Windows.Restart = $true
    Assert-Match (Install-Package -AllowGroup 'RDMA Users') 'Restart Windows'
    Restart-Windows
    Assert-Equal (Get-AdmittedGroup) $LocalGroup
}

Test-Case 'a value that was set by hand and is wrong is pointed out' {
    Install-Package
    $Windows.Registry["$Services\ibbusrs\Parameters"] = @{ AllowedGroup = 'Users' }
    Assert-Match (Install-Package) 'not a SID, and is ignored: Users', 'Only elevated'
}

Test-Case 'a group is admitted over a real adapter' {
    $card = Add-Card
    Assert-Match (Install-Package -Filter -AllowGroup 'RDMA Users') 'Members of'
    Assert-Equal ((Get-AdmittedGroup), "$($card.Stack)") ($LocalGroup, 'card ibbusrs')
}
