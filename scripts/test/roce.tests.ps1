# install.ps1 -RoceAddress, -RocePeers, -RoceUdpSend and -NoRoce.

$Own = '192.168.1.20'

function Get-OurRule { $Windows.Rules | Where-Object Name -NE Other }

# What the driver read when it was loaded, and then whom the firewall admits.
function Get-RoceState { "$($Windows.Loaded.Roce -join '|') <- $(Get-OurRule | ForEach-Object { $_.MockAddressFilter.RemoteAddress })" }
$RoceOff = '|| <- '

Test-Case 'by default there is no RoCE value and no rule, and no need of a firewall' {
    $Windows.Failing = 'mpssvc'
    Assert-Match (Install-Package) 'RoCE is off.*-RoceAddress'
    Assert-Equal (Get-RoceState) $RoceOff
    Assert-Equal (Uninstall-Package) 'Removed.'
}

Test-Case 'an address opens one port to its subnet, and uninstall leaves nothing' {
    $before = Get-Snapshot
    Assert-Match (Install-Package -RoceAddress ' 10.1.130.5 ') 'on at 10.1.130.5, for its own subnet', 'Allow UDP 4791 from 10.1.128.0/17 to 10.1.130.5'
    Assert-Equal ($LASTEXITCODE, (Get-RoceState)) (0, '10.1.130.5|| <- 10.1.128.0/17')
    $rule = Get-OurRule
    Assert-Equal ($rule.Direction, $rule.Enabled, $rule.LocalOnlyMapping, $rule.MockPortFilter.RemotePort[0]) 'Inbound True False Any'
    Assert-Equal $rule.MockAddressFilter.LocalAddress '10.1.130.5 224.0.0.0-239.255.255.255'
    Uninstall-Package
    Assert-Equal (Get-Snapshot) $before
}

Test-Case 'a rule that is made on a trusted network does not open the port on a public one' {
    $profiles = [ordered] @{ Private = 'Domain, Private'; DomainAuthenticated = 'Domain, Private'; Public = 'Any'; '' = 'Any' }
    foreach ($category in $profiles.Keys) {
        $Windows.Networks.Ethernet = $category
        Assert-Match (Install-Package -RoceAddress $Own) "Profiles: $($profiles[$category])\."
    }
}

Test-Case 'peers are taken however they are typed' {
    $spellings = '10.0.0.7,10.2.0.0/16', ' 10.0.0.7 ; 10.2.0.0 / 16; ', '10.0.0.7 10.2.0.0/16', ('10.0.0.7', '10.2.0.0/16'),
    "'10.0.0.7/32', '10.2.3.4/16',,10.0.0.7"
    foreach ($typed in $spellings) {
        Install-Package -RoceAddress $Own -RocePeers $typed -RoceUdpSend
        Assert-Equal (Get-RoceState) "$Own|10.0.0.7,10.2.0.0/16|1 <- 10.0.0.7 10.2.0.0/16"
    }
    Assert-Equal ($Windows.Loaded.Roce | ForEach-Object { $_.GetType().Name }) 'String String Int32'
    Install-Package -RoceAddress 172.16.0.9 -RocePeers (1..64 | ForEach-Object { "10.0.0.$_" })
    Assert-Equal (Get-OurRule).MockAddressFilter.RemoteAddress.Count 64
}

Test-Case 'bad RoCE options are explained, and change nothing' {
    Install-Package -RoceAddress $Own
    $addresses = [ordered] @{
        'not an IPv4 address' = '', 'lab-pc', '10.1', '192.168.001.020', '192.168.1.256', '192.168.1.20.', '1.2.3.4.5', 'fe80::1%7', "$Own/24", "1.2.3.$([char] 0x664)"
        'multicast' = '224.0.0.1', '239.1.1.1'; 'loopback' = '127.0.0.1'; 'that a machine can have' = '0.0.0.0', '255.255.255.255'
        'not an address of this machine, which has 192.168.1.20 \(Ethernet\), 10' = '192.168.1.21'
        'in use by another' = '172.17.0.9'; 'Name them with -RocePeers' = '172.16.0.9'
    }
    foreach ($reason in $addresses.Keys) {
        foreach ($typed in $addresses[$reason]) { Assert-Refusal { Install-Package -RoceAddress $typed } "-RoceAddress .*$reason" }
    }
    $lists = [ordered] @{
        'not an IPv4 address' = '10.1', '10.0.0.1,010.0.0.2', '10.0.0.1-10.0.0.9', 'Any', '/24'; 'multicast' = '224.0.0.0/4'; 'can have' = '0.0.0.0'
        'prefix length' = '0.0.0.0/0', '10.0.0.0/33', '10.0.0.0/', '10.0.0.0/08', '10.0.0.0/255.0.0.0', '10.0.0.0/8/8'
        'is empty' = '', ' ; '; 'has 65 entries' = (1..65 | ForEach-Object { "10.0.0.$_" }) -join ','
    }
    foreach ($reason in $lists.Keys) {
        foreach ($typed in $lists[$reason]) { Assert-Refusal { Install-Package -RoceAddress $Own -RocePeers $typed } "-RocePeers .*$reason" }
    }
    Assert-Refusal { Install-Package -RocePeers 10.0.0.7 } 'need -RoceAddress'
    Assert-Refusal { Install-Package -RoceUdpSend } 'need -RoceAddress'
    Assert-Refusal { Install-Package -RoceAddress $Own -NoRoce } 'not both'
    Assert-Refusal { Install-Package -RoceAddress $Own -Filter } 'software adapter, which -Filter'
    Assert-Refusal { & "$Scripts/install.ps1" -RoceAddress $Own -RocePeers 10.0.0.7 10.0.0.8 } 'commas between'
    $Windows.Failing = 'mpssvc'
    Assert-Refusal { Install-Package -RoceAddress $Own } 'Firewall does not answer'
}

Test-Case 'an update keeps RoCE, an address replaces all of it, and -NoRoce ends it' {
    Install-Package -RoceAddress $Own -RocePeers 10.0.0.7 -RoceUdpSend
    Assert-Match (Install-Package (New-Package 'the next build') -AllowGroup Users) 'for 10.0.0.7, and sends through'
    Assert-Equal (Get-RoceState) "$Own|10.0.0.7|1 <- 10.0.0.7"
    Install-Package -RoceAddress 10.1.130.5
    Assert-Equal (Get-RoceState) '10.1.130.5|| <- 10.1.128.0/17'
    1..2 | ForEach-Object { Assert-Match (Install-Package -NoRoce) 'RoCE is off'; Assert-Equal (Get-RoceState) $RoceOff }
    Assert-Equal ($Windows.Loaded.AllowedGroup, $Windows.Rules.Name) 'S-1-5-32-545 Other'
}

Test-Case 'RoCE applies after a restart that Windows asks for' {
    $Windows.Restart = $true
    Assert-Match (Install-Package -RoceAddress $Own) 'Restart Windows'
    Restart-Windows
    Assert-Equal (Get-RoceState) "$Own|| <- 192.168.1.0/24"
}

Test-Case 'a change of RoCE that a program holds up is not called done, but the firewall follows at once' {
    Install-Package -RoceAddress $Own
    $Windows.Attached = $true
    Assert-Match (Install-Package -RoceAddress $Own -RocePeers 10.0.0.7) 'RoCE settings', 'Close the programs'
    Assert-Equal ($LASTEXITCODE, (Get-RoceState)) (3010, "$Own|| <- 10.0.0.7")
    Install-Package -NoRoce
    Assert-Equal ($LASTEXITCODE, (Get-RoceState)) (3010, "$Own|| <- ")
}

$HalfWay = [ordered] @{
    'code 10' = { $Windows.Problem = 10 }
    'disable-device' = { $Windows.Failing = '/disable-device' }
    'refused the rule' = { $Windows.Failing = 'New-NetFirewallRule' }
}
foreach ($symptom in $HalfWay.Keys) {
    Test-Case "a failure half-way leaves no rule, and the next run says so: $symptom" {
        Install-Package -RoceAddress $Own
        & $HalfWay[$symptom]
        Assert-Failure { Install-Package -RoceAddress $Own -RocePeers 10.0.0.7 } $symptom
        Assert-Equal $Windows.Rules.Name Other
        $Windows.Problem, $Windows.Failing = 0, ''
        Assert-Match (Install-Package) 'rule .* is missing'
    }
}

Test-Case 'uninstall removes the rest if it cannot remove the rule, and can be run again' {
    $before = Get-Snapshot
    Install-Package -RoceAddress $Own
    $Windows.Failing = 'Remove-NetFirewallRule'
    Assert-Failure { Uninstall-Package } 'except for the firewall rule'
    Assert-Equal (Get-BusCount) 0
    $Windows.Failing = ''
    Uninstall-Package
    Assert-Equal (Get-Snapshot) $before
}

Test-Case 'the report shows the RoCE settings and the rule, and selftest leaves them alone' {
    Install-Package -RoceAddress $Own -RocePeers 10.0.0.7
    $before = Get-Snapshot
    Assert-Match (Invoke-Selftest).Report "RoCE is on at $Own, for 10.0.0.7", 'UDP 4791 from 10.0.0.7', 'installed: .*the firewall rule'
    Assert-Equal (Get-Snapshot) $before
}
